"""A call that pauses gives the result of one that does not, shows its progress, and can be interrupted."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrisk as jxr
from jaxrisk.parts import chunks
from jaxrisk.parts.progress import progress_bar


@chunks.resumable(lambda count: chunks.Length(count, 1e-5))
def counting(count, chunk):
    """A linear congruential generator, so that no step can be skipped, repeated or optimized away."""
    return chunks.while_loop(
        chunk,
        lambda state: state[0] < count,
        lambda state: (state[0] + 1, state[1] * 1664525 + 1013904223),
        (jnp.int32(0), jnp.uint32(1)),
        lambda state: (state[0], None),
    )


@pytest.fixture
def shown(monkeypatch):
    """Pause after every unit, and record what the bar is told."""
    seen, show = [], chunks.show
    monkeypatch.setattr(chunks, "_CHUNK_SECONDS", 1e-9)
    monkeypatch.setattr(chunks, "_GROWTH", 1)
    monkeypatch.setattr(chunks, "show", lambda done, *rest: (seen.append(done), show(done, *rest)))
    return seen


@pytest.fixture(scope="module")
def sample():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 3))
    return x, x @ [1.0, -1.0, 0.0] + rng.normal(size=40)


def test_a_paused_loop_goes_on_where_it_stopped(shown, capsys):
    expected = 1
    for _ in range(9):
        expected = (expected * 1664525 + 1013904223) % 2**32
    with progress_bar(True):
        assert counting(np.int32(9))[1] == expected
    assert sorted(set(shown)) == list(range(1, 10))
    assert "9/9" in capsys.readouterr().err


def test_short_and_traced_calls_neither_pause_nor_print(shown, capsys):
    def traced(count):
        with progress_bar(True):
            return counting(count)

    assert counting(np.int32(9))[1] == jax.jit(traced)(9)[1]
    assert shown == []
    assert capsys.readouterr().err == ""


def test_ctrl_c_stops_a_long_fit_without_a_bar(sample, monkeypatch):
    reached = []

    def interrupt(done, *_):
        reached.append(done)
        if len(reached) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(chunks, "_UNWATCHED_SECONDS", 0.2)
    monkeypatch.setattr(chunks, "show", interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            jxr.fit_linear(
                jxr.losses.Squared(), *sample, solver=jxr.solvers.GradientDescent(), tol=0, max_steps=10**9
            )
    finally:
        signal.signal(signal.SIGINT, previous)
    assert 0 < reached[0] < reached[1] < 10**9


def test_a_fit_in_chunks_takes_the_textbook_steps(sample, shown, capsys):
    x, y = sample
    design, params = np.column_stack([x, np.ones(40)]), np.zeros(4)
    for _ in range(5):
        params -= design.T @ (design @ params - y) / np.linalg.norm(design, 2) ** 2
    solver = jxr.solvers.GradientDescent()
    fit = jxr.fit_linear(jxr.losses.Squared(), x, y, solver=solver, tol=0, max_steps=5, progress=True)
    np.testing.assert_allclose(fit.predictor.coef, params[:3], rtol=1e-9)
    assert shown[-3:] == [3, 4, 5]
    assert "5/5" in capsys.readouterr().err


def test_a_path_in_chunks_solves_every_ridge_problem(sample, shown):
    x, y = sample
    scales, centered = [1.0, 0.1, 0.01], x - x.mean(axis=0)
    path = jxr.fit_path(
        jxr.losses.Squared(), x, y, penalty=jxr.penalties.L2(1.0), scales=scales, progress=True
    )
    expected = [np.linalg.solve(centered.T @ centered + 40 * s * np.eye(3), centered.T @ y) for s in scales]
    np.testing.assert_allclose(path.predictor.coef, expected, rtol=1e-8)
    assert sorted(set(shown)) == [1, 2, 3]


def test_any_objective_runs_in_chunks(shown):
    solver = jxr.solvers.GradientDescent(4.0)
    solution = jxr.minimize(jnp.square, 1.0, solver=solver, tol=0, max_steps=5, progress=True)
    assert solution.params == 0.5**5 and sorted(set(shown)) == [1, 2, 3, 4, 5]


def test_progress_is_a_flag():
    with pytest.raises(TypeError, match="progress must be True or False"), progress_bar("yes"):
        pass
