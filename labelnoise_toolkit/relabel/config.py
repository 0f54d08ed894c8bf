"""Every constant that the default method's accuracy was tuned with."""

from dataclasses import dataclass

from .._arrays import check_count, check_fraction, check_positive


@dataclass(frozen=True, kw_only=True)
class RelabelConfig:
    """Settings of the default method, passed as ``config=``. The methods page has the formulas that use them.

    Attributes:
        held_out_share: The share of rows whose labels are kept out of the loss, to measure memorisation.
        significance: The standard errors that are taken off a measurement before it is acted on.
        boost_scale: The boost, in nats, that opens the gate by ``1 - 1/e``.
        gain_scale: The trusted rows' gain in log loss, in nats, that does the same. It serves for the echo too, and
            for the boost if the kernel's trusted rows keep their given label.
        bias_scale: The bias of the given labels, in nats summed over refits, that takes all their weight. It is
            measured only with the look-ahead, or trusted rows of (x, y).
        lag: How far the averaged model trails the live one, as a share of the training so far. 1 averages all of it.
        anchor_share: The surest share of each predicted class, whose labels are counted to give the transition matrix.
        remove_boost: Take what the model has memorised out of its opinion of a row.
        sharpening: Without trusted rows, the least weight of the model's opinion under heavy noise.
        heavy_noise: The share of wrong labels from which that holds. Below it, the least weight falls in proportion.
        balance_classes: Hold the model's class shares where trusted rows put them, or else keep classes from dying.
        kernel_noise: The noise variance of the Gaussian process on the trusted rows.
        linear_kernel: The weight of its linear kernel, beside a Gaussian one of weight 1.
        local_kernel: The weight of its kernel between rows that were given the same label.
        calibration_rows: The most trusted rows that are never trained on, so that they can weigh the evidence.
        trusted_weight: How many training rows one of the other trusted rows counts for in the loss. 0 is off.
        lookahead_step: The share of a trusted batch's loss that one move of the look-ahead removes, to first order.
        lookahead_leak: The share of its earlier moves that each one drops.

    >>> RelabelConfig(trusted_weight=0).lag
    0.25
    """

    held_out_share: float = 0.05
    significance: float = 1.0
    boost_scale: float = 0.15
    gain_scale: float = 0.05
    bias_scale: float = 0.01
    lag: float = 0.25
    anchor_share: float = 0.35
    remove_boost: bool = True
    sharpening: float = 1.5
    heavy_noise: float = 0.2
    balance_classes: bool = True
    kernel_noise: float = 0.5
    linear_kernel: float = 1.5
    local_kernel: float = 1.0
    calibration_rows: int = 256
    trusted_weight: float = 3.0
    lookahead_step: float = 0.3
    lookahead_leak: float = 0.1

    def __post_init__(self) -> None:
        scales = "boost_scale", "gain_scale", "bias_scale"
        for name in (*scales, "lag", "anchor_share", "heavy_noise", "kernel_noise", "lookahead_step"):
            check_positive(getattr(self, name), name)
        for name in ("significance", "sharpening", "linear_kernel", "local_kernel", "trusted_weight"):
            check_positive(getattr(self, name), name, zero=True)
        for name in ("lag", "anchor_share", "heavy_noise", "lookahead_leak"):
            check_fraction(getattr(self, name), name)
        if check_fraction(self.held_out_share, "held_out_share") > 0.5:
            raise ValueError(f"held_out_share is {self.held_out_share}. Hold out half of the rows at most.")
        check_count(self.calibration_rows, "calibration_rows", 1)
