# The tropical paper's schedule.
name: paper
