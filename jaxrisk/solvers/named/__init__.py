"""The solvers that a user can name. Each gives an `Iteration`, and leaves the loop to others."""
