"""The methods of `Fit` that draw. matplotlib is imported on the first call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bqr._posterior.digest import inputs
from bqr._reports import parameters, wording
from bqr._reports.fit_reports import Reports
from bqr._reports.slices import Slicer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from bqr._reports.pictures import Painter


class Plots(Reports):
    """Each plot takes `ax` and returns it, and its title names the model and the held inputs."""

    def plot(
        self,
        x: str | None = None,
        *,
        by: str | None = None,
        at: Any = None,
        ci_prob: float = 0.95,
        simultaneous: bool = False,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw the data, and the quantile curves with their credible bands.

        Parameters
        ----------
        x : str, optional
            The input to plot along. By default the first GP's, or else the first number.
        by : str, optional
            A category whose levels each get their own curves. By default a GP's ``by=``, or a
            category of at most three levels, unless `at` holds it.
        at : dict, optional
            Values for the other inputs. By default a number is held at its median, a category at
            its commonest level, and ``(1 | g)`` at a new group. The points drawn are the rows that
            have the held levels, whatever their other numbers.
        ci_prob : float, default 0.95
            The probability of the bands.
        simultaneous : bool, default False
            Whether a band holds its whole curve at once.
        ax : matplotlib.axes.Axes, optional
            By default, a new figure's.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return self._painter().curves(x, by, at, ci_prob, bool(simultaneous), ax)

    def plot_fan(
        self,
        x: str | None = None,
        *,
        at: Any = None,
        regions: Sequence[tuple[float, float]] | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Shade the regions between the quantiles, where y falls, and draw the median.

        Parameters
        ----------
        x, at, ax
            As in `plot`.
        regions : sequence of (float, float), optional
            Such as ``[(0.25, 0.75), (0.05, 0.95)]``. The default is that of `bqr.plots.fan_chart`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return self._painter().fan(x, at, regions, ax)

    def plot_quantile_function(
        self, at: Any = None, *, ci_prob: float = 0.95, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the quantile against τ at chosen inputs, with credible bands.

        Parameters
        ----------
        at : DataFrame or dict, optional
            At most 7 rows. Inputs left out are held as in `plot`. By default, three values of the
            input that `plot` goes along.
        ci_prob, ax
            As in `plot`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return self._painter().quantile_function(at, ci_prob, ax)

    def plot_surface(
        self,
        x: str | None = None,
        y: str | None = None,
        *,
        tau: float | None = None,
        at: Any = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw a map of one quantile over two inputs. Places far from the data are hatched.

        Parameters
        ----------
        x, y : str, optional
            The two inputs. By default, the first two of a GP of several inputs.
        tau : float, optional
            A fitted level. By default, the nearest to the median.
        at, ax
            As in `plot`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return self._painter().surface(x, y, tau, at, ax)

    def plot_effect(
        self,
        term: str | None = None,
        *,
        x: str | None = None,
        tau: float | None = None,
        at: Any = None,
        ci_prob: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw one term's centred effect at each τ, or a map if it reads several numbers.

        Parameters
        ----------
        term : str, optional
            A term as `effects` names it. By default, the first GP.
        x : str, optional
            An input of the term, along which to draw curves in place of a map.
        tau : float, optional
            The one level to show. By default all, or on a map the nearest to the median.
        at, ci_prob, ax
            As in `plot`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return self._painter().effect(self._digest.feature_means, term, x, tau, at, ci_prob, ax)

    def plot_coefficients(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        ci_prob: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw coefficients against τ, with credible bands.

        Parameters
        ----------
        terms : str or sequence of str, optional
            At most 7 names from `coefficients`. By default, the first after the intercept.
        ci_prob, ax
            As in `plot`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return self._painter().coefficients(self.coefficients(ci_prob=ci_prob), terms, ci_prob, ax)

    def plot_calibration(
        self,
        rows: Any = None,
        *,
        x: str | None = None,
        bins: int = 8,
        ci_prob: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw the share of points below each curve, by bin, against binomial limits.

        Parameters
        ----------
        rows, x, bins, ci_prob
            As in `calibration`.
        ax : matplotlib.axes.Axes, optional
            By default, a new figure's.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from bqr import plots

        table = self.calibration(rows, x=x, bins=bins, ci_prob=ci_prob)
        title = f"{self._caption()}\non {'the training' if rows is None else 'the given'} rows"
        return plots.calibration(
            table, ci_prob=ci_prob, xlabel=table.attrs["x"], title=title, ax=ax
        )

    def plot_bound(self, *, ax: "Axes | None" = None) -> "Axes":
        """Draw a variational fit's lower bound by iteration.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, a new figure's.

        Returns
        -------
        matplotlib.axes.Axes
            Each τ's bound is shown less its final value, so that all share one scale.
        """
        from bqr import plots

        pairs = zip(
            self._posterior.taus, parameters.bounds(self._posterior, self._record), strict=True
        )
        traces = {f"τ = {tau:g} (ends at {b[-1]:.6g})": b - b[-1] for tau, b in pairs}
        return plots.trace(traces, ylabel="lower bound − final value", title=self._caption(), ax=ax)

    def _caption(self) -> str:
        return wording.caption(self._posterior.calibrated, self._record)

    def _painter(self) -> "Painter":
        from bqr._reports.pictures import Painter

        design = self._posterior.design
        ranges = dict(zip(inputs(design), self._digest.input_ranges, strict=True))
        response = design.response.factor.name
        return Painter(
            Slicer(self._posterior, ranges), self._record.rows, self._caption(), response
        )
