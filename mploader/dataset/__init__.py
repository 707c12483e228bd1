"""`Dataset`. Each method checks its arguments and builds a node, whose op holds the logic.

A method that is called on the class is in `constructors.py`. One that is called on a dataset and
returns another is in `transformations.py`. The rest run or describe a dataset, and are in `dataset.py`.
"""
