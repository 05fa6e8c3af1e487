"""Using what a workspace holds: predictions, evaluation, masks and exports."""
