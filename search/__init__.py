"""Goals, the search space, the policy that Optuna is part of, and the steps that carry it out."""
