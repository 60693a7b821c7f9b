# The strongest attack here.
name: facet
