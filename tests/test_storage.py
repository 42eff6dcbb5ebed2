import dataclasses
import errno
import json
import os
import pickle
import runpy
import zlib
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from test_data_types import DATA, DATES, DAYS, FORMULA, GROUP, STORED, ZONED

import bqr
from bqr._posterior.lazy import Lazy

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")

FIXTURES = Path(__file__).parent / "fixtures"
MAKER = runpy.run_path(str(FIXTURES / "make_saved_fits.py"))
TABLE, NEW = MAKER["table"](), MAKER["new_rows"]()
ONLY_FOR_FITTING = {"problems", "sites", "digest", "formula", "collinear", "adaptive", "candidates"}
FITS = {name: MAKER["FITS"][name] for name in ("every_term", "mean_field", "draws")} | {
    "intercept": ("y ~ 1", {"calibrate": False, "noncrossing": False}, {}),
    "line": ("y ~ x + g", {}, {}),
    "censored clusters": ("Surv(y, flag) ~ x", {"cluster": "person"}, {}),
    "calibrated draws": (
        "y ~ gp(x) + g",
        {},
        {"method": "gibbs", "draws": 20, "tune": 20, "hyperparameters": "hold"},
    ),
}


@pytest.fixture(scope="module", params=FITS)
def saved(request, tmp_path_factory):
    formula, of_model, of_fit = FITS[request.param]
    fit = bqr.Model(formula, TABLE, [0.2, 0.7], **of_model).fit(progressbar=False, **of_fit)
    path = tmp_path_factory.mktemp("fits") / "fit.nc"
    fit.save(path)
    return fit, path


@pytest.fixture(scope="module")
def small():
    return bqr.Model("y ~ gp(x)", TABLE[:40], calibrate=False).fit(random_seed=0)


@pytest.fixture
def file(small, tmp_path):
    small.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def assert_same_predictions(one, other, new=NEW):
    pd.testing.assert_frame_equal(one.predict(new), other.predict(new), check_exact=True)
    xr.testing.assert_identical(one.predict_draws(new), other.predict_draws(new))


def differences(one, other, path):
    """Walk two objects field by field, so that a field that the schema forgets is noticed."""
    if dataclasses.is_dataclass(one) or hasattr(one, "_fields"):
        assert type(one) is type(other), path
        names = getattr(one, "_fields", None) or [field.name for field in dataclasses.fields(one)]
        # A saved prior of the weights is only K(θ), without the priors of θ.
        unsaved = {"hyperparameters"} if "weight_priors" in path else set()
        for name in set(names) - ONLY_FOR_FITTING - unsaved:
            yield from differences(getattr(one, name), getattr(other, name), f"{path}.{name}")
    elif isinstance(one, Lazy):
        yield from differences(one.get(), other.get(), path)
    elif isinstance(one, dict):
        assert list(one) == list(other), path
        yield from differences(list(one.values()), list(other.values()), path)
    elif isinstance(one, list | tuple):
        for position, pair in enumerate(zip(one, other, strict=True)):
            yield from differences(*pair, f"{path}[{position}]")
    elif isinstance(one, pd.DataFrame):
        pd.testing.assert_frame_equal(one, other)
    elif np.size(one) == np.size(other) == 0:
        return
    elif not np.array_equal(one, other, equal_nan=np.asarray(one).dtype.kind == "f"):
        yield path


def test_every_field_comes_back(saved):
    fit, loaded = saved[0], bqr.load(saved[1])
    pairs = [(each._posterior, each._record) for each in (fit, loaded)]
    assert not list(differences(*pairs, "fit"))


def test_a_loaded_fit_says_the_same(saved):
    fit, loaded = saved[0], bqr.load(str(saved[1]))
    assert_same_predictions(loaded, fit)
    for report in ("predict", "summary", "coefficients"):
        pd.testing.assert_frame_equal(getattr(loaded, report)(), getattr(fit, report)())
    pd.testing.assert_frame_equal(loaded.hyperparameters, fit.hyperparameters)
    assert (repr(loaded), str(loaded.diagnose())) == (repr(fit), str(fit.diagnose()))


@pytest.mark.parametrize("options", [{}, {"calibrate": False}, {"cluster": "person"}], ids=str)
def test_a_fit_and_its_model_can_be_pickled(options):
    model = bqr.Model("y ~ gp(x)", TABLE, **options)
    fit = model.fit(random_seed=0)
    assert_same_predictions(pickle.loads(pickle.dumps(fit)), fit)
    assert_same_predictions(pickle.loads(pickle.dumps(model)).fit(random_seed=0), fit)


def test_arviz_opens_the_file_and_finds_the_fits_idata(saved):
    fit, path = saved
    opened, loaded = az.from_netcdf(path), bqr.load(path).idata
    for group in ("posterior", "log_likelihood", "observed_data"):
        for name, expected in fit.idata[group].data_vars.items():
            xr.testing.assert_equal(opened[group][name], expected)
            # z and the hyperparameters that were held belong to the prior, which is not saved.
            is_held = "draw" in expected.dims and (expected == expected.isel(draw=0)).all()
            if name in loaded[group] or not (name == "z" or is_held):
                xr.testing.assert_equal(loaded[group][name], expected)
    opened.close()


def test_without_data_no_array_has_a_value_for_each_row(saved, tmp_path):
    fit = saved[0]
    fit.save(tmp_path / "fit.nc", include_data=False)
    with xr.open_datatree(tmp_path / "fit.nc") as tree:
        assert all(len(TABLE) not in group.sizes.values() for group in tree.subtree)
    content = (tmp_path / "fit.nc").read_bytes()
    assert not any(value.tobytes() in content for value in TABLE["y"].sort_values().to_numpy()[:50])

    loaded = bqr.load(tmp_path / "fit.nc")
    assert_same_predictions(loaded, fit)
    pd.testing.assert_frame_equal(loaded.coefficients(), fit.coefficients())
    np.testing.assert_allclose(loaded.summary()["sigma"], fit.summary()["sigma"])
    with pytest.raises(ValueError, match="without its training rows"):
        loaded.predict()
    loaded.save(tmp_path / "fit.nc")
    assert_same_predictions(bqr.load(tmp_path / "fit.nc"), fit)


def round_trip(data, folder, formula=FORMULA):
    fit = bqr.Model(formula, data, calibrate=False).fit()
    fit.save(folder / "fit.nc")
    return bqr.load(folder / "fit.nc").predict(), fit.predict()


def test_every_type_of_column_can_be_saved(tmp_path):
    columns = {f"{name}{j}": values for j, (name, values) in enumerate(p.values for p in STORED)}
    terms = [f"gp({name}, basis=4)" if name[0] == "x" else name for name in columns]
    formula = f"y ~ {' + '.join(terms)}"
    found, expected = round_trip(DATA.assign(**columns), tmp_path, formula)
    pd.testing.assert_frame_equal(found.loc[:, "tau":], expected.loc[:, "tau":])


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7] * 60, name="x"),
        pd.Index([f"é/{day}" for day in DAYS]),
        pd.DatetimeIndex(DATES),
        pd.PeriodIndex(DATES.dt.to_period("D")),
        pd.MultiIndex.from_arrays([GROUP.astype("category"), ZONED]),
    ],
    ids=["repeated", "text", "dates", "periods", "two levels"],
)
def test_the_index_is_saved(index, tmp_path):
    pd.testing.assert_frame_equal(*round_trip(DATA.astype({"g": str}).set_axis(index), tmp_path))


def test_an_index_of_mixed_things_is_saved_as_text(tmp_path):
    found, _ = round_trip(DATA.set_axis(pd.Index(["a", (1, 2), *range(58)])), tmp_path)
    assert list(found.index[:3]) == ["a", "(1, 2)", "0"]


def test_a_large_fit_keeps_a_reasonable_size(tmp_path):
    x = np.linspace(0, 1, 20_000)
    y = x + np.random.default_rng(0).normal(size=len(x))
    bqr.Model("y ~ x", {"x": x, "y": y}, [0.1, 0.5, 0.9]).fit().save(tmp_path / "fit.nc")
    assert (tmp_path / "fit.nc").stat().st_size < 150 * len(x)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_whole(small, file, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        small.save(file, include_data=False)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def test_saving_again_keeps_a_link_and_the_permissions(small, file):
    file.chmod(0o600)
    size, link = file.stat().st_size, file.with_name("latest.nc")
    link.symlink_to(file)
    small.save(link, include_data=False)
    assert link.is_symlink()
    assert file.stat().st_size < size
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_bad_path_is_named(small, tmp_path):
    with pytest.raises(ValueError, match="no folder"):
        small.save(tmp_path / "absent" / "fit.nc")
    with pytest.raises(ValueError, match="not a file"):
        small.save(tmp_path)
    with pytest.raises(FileNotFoundError, match="no file"):
        bqr.load(tmp_path / "absent.nc")
    with pytest.raises(TypeError, match="path"):
        bqr.load(3)


@pytest.mark.parametrize("share", [0.0001, 0.01, 0.5, 0.9999])
def test_a_truncated_file_is_refused(file, share):
    content = file.read_bytes()
    file.write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match="truncated or damaged"):
        bqr.load(file)


def test_a_changed_byte_in_any_array_is_noticed(file):
    content = file.read_bytes()
    with h5py.File(file) as root:
        offsets = [array.id.get_offset() for array in root["bqr"].values()]
    offsets = [offset for offset in offsets if offset]
    assert len(offsets) > 10
    for at in offsets:
        file.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(ValueError, match="checksum"):
            bqr.load(file)


def test_damage_anywhere_gives_an_error_or_the_right_answer(small, file):
    content, refused = file.read_bytes(), 0
    for at in [*range(0, 4000, 200), *range(len(content) - 60_000, len(content), 1500)]:
        file.write_bytes(content[:at] + b"\xff" * 16 + content[at + 16 :])
        try:
            loaded = bqr.load(file)
        except ValueError as error:
            assert file.name in str(error)
            refused += 1
        else:
            pd.testing.assert_frame_equal(loaded.predict(), small.predict())
    assert refused > 5


def test_a_foreign_file_is_refused(small, file):
    for content in (b"", b"x,y\n1,2\n", pickle.dumps(small)):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="not a saved bqr fit"):
            bqr.load(file)
    small.idata.to_netcdf(str(file), engine="h5netcdf")
    with pytest.raises(ValueError, match="not a saved bqr fit"):
        bqr.load(file)


def test_a_newer_file_is_refused(file):
    with h5py.File(file, "r+") as root:
        root.attrs["bqr_format_version"] = 99
    with pytest.raises(ValueError, match=r"version 99.*Upgrade bqr"):
        bqr.load(file)


def test_a_description_that_lacks_a_part_is_refused(file):
    with h5py.File(file, "r+") as root:
        description = json.loads(root["bqr/description"][()].tobytes())
        del description["curves"]["scale"], root["bqr/description"]
        text = json.dumps(description).encode()
        root["bqr/description"] = np.frombuffer(text, np.uint8)
        root["bqr"].attrs["description_crc32"] = zlib.crc32(text)
    with pytest.raises(ValueError, match=r"damaged.*scale"):
        bqr.load(file)


def test_the_ladder_of_many_groups_is_stored_without_its_negligible_covariances(tmp_path):
    rng, g = np.random.default_rng(0), np.arange(1500) // 3
    x = rng.uniform(size=len(g))
    table = {"x": x, "g": g, "y": x + rng.normal(size=500)[g] + rng.normal(size=len(g))}
    fit = bqr.Model("y ~ gp(x) + (1 | g)", table, [0.5]).fit(random_seed=0)
    fit.save(tmp_path / "fit.nc", include_data=False)
    with h5py.File(tmp_path / "fit.nc") as file:
        assert file["bqr/curves.ladder.weights.own"].shape[1] == 500
        cross = file.get("bqr/curves.ladder.weights.cross")
        assert cross is None or cross.shape[-1] < file["bqr/curves.weights.root"].shape[1] / 2
    new = {"x": 0.5, "g": [0, 499]}
    ends = [own.prediction_interval(new, 0.1, 0.9) for own in (fit, bqr.load(tmp_path / "fit.nc"))]
    pd.testing.assert_frame_equal(*ends)
