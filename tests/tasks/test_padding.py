"""A loop over samples of many sizes compiles a handful of times, and gives each sample's own answer."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrisk as jxr


def test_a_hundred_row_counts_share_their_programs(caplog):
    random, loss = np.random.default_rng(0), jxr.losses.Squared()
    with jax.log_compiles():
        for count in range(30, 1030, 10):
            x, y, offset = random.normal(size=(count, 13)), *random.normal(size=(2, count))
            fit = jxr.fit_linear(loss, x, y, offset=offset)
            params, (residual,), *_ = np.linalg.lstsq(np.c_[x, np.ones(count)], y - offset)
            np.testing.assert_allclose(fit.predictor.coef, params[:-1], atol=1e-12)
            np.testing.assert_allclose(
                jxr.empirical_risk(fit.predictor, loss, x, y - offset), residual / count
            )
    assert 2 <= caplog.text.count("Finished XLA compilation") <= 8

    frame = pd.DataFrame(x[:77], columns=list("abcdefghijklm"))
    assert jxr.fit_linear(loss, frame, y[:77]).predictor.columns == tuple(frame)
    with pytest.raises(ValueError, match="NaN in row 3, column 'b'"):
        jxr.fit_linear(loss, frame.mask(frame == x[3, 1])[:75], y[:75])


def test_results_of_padded_samples_hold_their_own_rows_alone(caplog):
    random, loss, line = np.random.default_rng(0), jxr.losses.Squared(), jxr.Linear([2.0], 1.0)
    for count in range(30, 40):
        x, y = random.random((count, 1), np.float32), random.random(count, np.float32)
        losses = (2 * x[:, 0] + 1 - y) ** 2
        with jax.log_compiles(count > 32):
            found = (
                jxr.predict(line, x),
                jxr.row_losses(line, loss, x, y),
                jxr.risk(loss, np.c_[x, x][:, :, None], np.c_[y, y]),
                jxr.RiskTally().update(losses).weight,
                jxr.mean_interval(y, support=(0, 1), method="hoeffding").upper,
            )
        upper = y.mean() + np.sqrt(np.log(40) / (2 * count))
        expected = 2 * x[:, 0] + 1, losses, np.mean((x[:, 0] - y) ** 2), count, upper
        for one, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(one, other, rtol=1e-4)
    assert "Compiling" not in caplog.text
