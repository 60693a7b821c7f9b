# The largest of several linear functions per class.
name: maxout
