"""A task kind from outside the package, with a setting, a row check and a metric of its own."""

from statistics import fmean

from orchestrator.plugins import Regression


class Rating(Regression):
    """One to five stars for a text."""

    rates = ("close_enough",)

    tolerance: float = 0.5
    """A prediction that is off by at most this many stars counts as right."""

    def example(self, record, layout):
        example = super().example(record, layout)
        if not 1 <= example.label <= 5:
            raise record.location.error("a rating is from 1 to 5")
        return example

    def measure(self, examples, predictions, setup):
        errors = [abs((line["prediction"] or 0) - one.label) for one, line in zip(examples, predictions, strict=True)]
        return {"close_enough": fmean(error <= self.tolerance for error in errors)}
