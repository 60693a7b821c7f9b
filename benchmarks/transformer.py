"""A small vision transformer, from timm."""

from timm.models.vision_transformer import VisionTransformer


def small_transformer(shape):
    return VisionTransformer(shape[1:], 7, shape[0], num_classes=0, embed_dim=64, depth=4, num_heads=4)
