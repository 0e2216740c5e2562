"""Evaluate, minimize and compare risks in JAX."""

import importlib
from typing import Any

from jaxrisk import laws, losses, penalties, solvers
from jaxrisk.parts.ensembles import member, stack
from jaxrisk.parts.predictors import Linear
from jaxrisk.parts.status import RiskWarning, Status
from jaxrisk.tasks.ensemble_risks import empirical_risks
from jaxrisk.tasks.fitting.batch import bootstrap_weights, fit_batch
from jaxrisk.tasks.fitting.linear import fit_linear
from jaxrisk.tasks.fitting.path import Path, fit_path
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.fitting.validation import CrossValidation, cross_validate
from jaxrisk.tasks.guarantees.comparison import confidence_set
from jaxrisk.tasks.guarantees.means import mean_interval
from jaxrisk.tasks.guarantees.race import Race, race
from jaxrisk.tasks.guarantees.request import Interval
from jaxrisk.tasks.guarantees.risks import risk_interval, risk_intervals
from jaxrisk.tasks.inference.rows import influence, leave_one_out_risk
from jaxrisk.tasks.inference.table import CoefficientTable, coefficient_table
from jaxrisk.tasks.inference.variance import covariance, standard_errors
from jaxrisk.tasks.minimizing.function import Solution, minimize
from jaxrisk.tasks.minimizing.model import fit_model
from jaxrisk.tasks.population.curve import learning_curve
from jaxrisk.tasks.population.decomposition import decompose_excess_risk
from jaxrisk.tasks.population.result import Decomposition, Estimate, LearningCurve
from jaxrisk.tasks.population.risks import (
    bayes_predictor,
    bayes_risk,
    conditional_risk,
    excess_risk,
    population_risk,
)
from jaxrisk.tasks.risk import empirical_risk, predict, row_losses
from jaxrisk.tasks.selection import RuleCheck, Selection, check_rule, is_minimizer, select, select_index
from jaxrisk.tasks.sharding import shard_rows
from jaxrisk.tasks.training.actions import risk
from jaxrisk.tasks.training.tail import cvar
from jaxrisk.tasks.training.tally import RiskTally

__all__ = [
    "CoefficientTable",
    "CrossValidation",
    "Decomposition",
    "Estimate",
    "Fit",
    "Interval",
    "LearningCurve",
    "Linear",
    "Path",
    "Race",
    "RiskTally",
    "RiskWarning",
    "RuleCheck",
    "Selection",
    "Solution",
    "Status",
    "bayes_predictor",
    "bayes_risk",
    "bootstrap_weights",
    "check_rule",
    "coefficient_table",
    "conditional_risk",
    "confidence_set",
    "covariance",
    "cross_validate",
    "cvar",
    "decompose_excess_risk",
    "empirical_risk",
    "empirical_risks",
    "excess_risk",
    "fit_batch",
    "fit_linear",
    "fit_model",
    "fit_path",
    "influence",
    "is_minimizer",
    "laws",
    "learning_curve",
    "leave_one_out_risk",
    "losses",
    "mean_interval",
    "member",
    "minimize",
    "penalties",
    "population_risk",
    "predict",
    "race",
    "risk",
    "risk_interval",
    "risk_intervals",
    "row_losses",
    "select",
    "select_index",
    "shard_rows",
    "solvers",
    "stack",
    "standard_errors",
]


def __getattr__(name: str) -> Any:
    """Import the modules that need an extra when they are first used."""
    if name in ("estimators", "plots"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
