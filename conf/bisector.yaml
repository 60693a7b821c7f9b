# Keys and their defaults are in tropbench/commands/bisector.py; `tropbench bisector --cfg job` prints them.
defaults: [_self_, {experiment@_global_: null}]
