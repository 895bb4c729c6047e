"""An interactive plot of a committee's psychometric curve."""

import io

import ipywidgets
import numpy as np
from matplotlib.figure import Figure, FigureBase
from numpy.typing import NDArray

from sercore.methods.psychometrics import compute_joint_weights, evaluate_curve, joint_sigma
from sercore.widgets.html_panel import HtmlPanel
from sercore.widgets.view import View, make_control, make_flex_row

_INITIAL_SIGMAS_AND_BIASES = [(0.8, 0.0), (1.0, -0.3), (1.2, 0.3), *[(1.0, 0.0)] * 4]


class CurvesView(View):
    """Sliders for each member's σ and bias, the error correlation and the committee size."""

    figsize = (7, 3.8)
    source = "Theory"

    def __init__(self) -> None:
        def make_slider(label: str, value: float, low: float, high: float) -> ipywidgets.Widget:
            options = {"value": value, "min": low, "max": high, "step": 0.05}
            return make_control(ipywidgets.FloatSlider, label, self._render_curves, **options)

        self.committee_size = make_control(
            ipywidgets.IntSlider, "committee size", self._render_curves, value=3, min=1,
            max=len(_INITIAL_SIGMAS_AND_BIASES),
        )  # fmt: skip
        self.correlation = make_slider("correlation", 0.5, 0, 0.95)
        self.members = [
            (make_slider(f"σ {number}", sigma, 0.2, 3), make_slider(f"bias {number}", bias, -2, 2))
            for number, (sigma, bias) in enumerate(_INITIAL_SIGMAS_AND_BIASES, start=1)
        ]
        self._member_rows = [make_flex_row(*sliders) for sliders in self.members]
        self.image, self.caption = ipywidgets.Image(format="png", width=700), HtmlPanel()
        committee_row = make_flex_row(self.committee_size, self.correlation)
        super().__init__([self.image, self.caption, committee_row, *self._member_rows])
        self._render_curves()

    def draw(self, figure: FigureBase) -> None:
        ax, clarity = figure.subplots(), np.linspace(-3, 3, 121)
        sigmas, biases = self._get_parameters()
        for index, (sigma, bias) in enumerate(zip(sigmas, biases, strict=True)):
            accuracy = evaluate_curve(clarity, sigma=sigma, bias=bias)
            ax.plot(clarity, 100 * accuracy, "0.6", lw=1, label=None if index else "members")
        curves = {"committee": (self.correlation.value, "C0-"), "if independent": (0, "C1--")}
        for name, (correlation, style) in curves.items():
            sigma = joint_sigma(sigmas, correlation)
            bias = float(compute_joint_weights(sigmas, correlation) @ biases)
            accuracy = evaluate_curve(clarity, sigma=sigma, bias=bias)
            ax.plot(clarity, 100 * accuracy, style, lw=2.5, label=f"{name}, σ = {sigma:.2f}")
        ax.set(xlabel="clarity", ylabel="accuracy (%)", xlim=(-3, 3), ylim=(0, 100))
        ax.legend(loc="upper left")

    def _get_parameters(self) -> NDArray[np.float64]:
        """Return the active members' sigmas and biases, `(2, n_members)`."""
        members = self.members[: self.committee_size.value]
        return np.array([(sigma.value, bias.value) for sigma, bias in members]).T

    def _render_curves(self) -> None:
        for index, row in enumerate(self._member_rows):
            row.layout.display = "flex" if index < self.committee_size.value else "none"
        # Fixed margins avoid running the layout engine on every slider event.
        figure = Figure(figsize=self.figsize, layout="none")  # type: ignore[arg-type]
        self.draw(figure)
        figure.subplots_adjust(left=0.09, right=0.98, bottom=0.13, top=0.97)
        figure.savefig(png := io.BytesIO(), format="png", pil_kwargs={"compress_level": 1})
        self.image.value = png.getvalue()
        sigmas, correlation = self._get_parameters()[0], self.correlation.value
        weights = ", ".join(map("{:.2f}".format, compute_joint_weights(sigmas, correlation)))
        text = f"Joint σ {joint_sigma(sigmas, correlation):.2f}, with weights {weights}."
        self.caption.render_macro("paragraph", text=text)
