# Your own: set data.path.
name: files
