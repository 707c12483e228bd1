"""The processes of a local pool: the template, how it is launched, and the workers it forks."""
