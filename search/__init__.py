"""Goals, the search space, Optuna, the schedule of rungs and the choice of winner."""
