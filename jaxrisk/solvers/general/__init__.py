"""The methods of `minimize` and `fit_model`, which know an objective only by its derivatives."""
