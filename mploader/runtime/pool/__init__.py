"""The pool of workers: starting it, sizing it, and replacing those that die or stall."""
