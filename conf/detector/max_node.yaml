# The most similar class signature is not the predicted class's.
name: max_node
