# No top: a custom model is the whole classifier.
name: none
