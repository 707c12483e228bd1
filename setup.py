"""The packages have two roots, which setup.cfg cannot search. All else is in that file."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["mploader", "mploader.*"]), *find_packages("workers")])
