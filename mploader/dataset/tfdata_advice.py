"""The methods of tf.data that `Dataset` lacks, each with our way to do the same."""

from typing import NoReturn


class _Lacking:
    """Raises on a class as on an instance, since some of tf.data's are static methods."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"mploader's Dataset has no {self._name}; {self._advice}")


_OPTIONS = "the order is always deterministic, and Loader takes workers, memory and seed"


class TfDataAdvice:
    counter = _Lacking("use Dataset.range(start, 2**62, step), or enumerate()")
    fingerprint = _Lacking('a loader\'s state_dict()["fingerprint"] stands for its pipeline')
    options = _Lacking(_OPTIONS)
    with_options = _Lacking(_OPTIONS)
    random = _Lacking(
        "use Dataset.from_tensors(0).repeat().random_map(lambda _, rng: rng.random())"
    )
    rejection_resample = _Lacking("use weighted_sample, or sample_from_datasets over the classes")
    snapshot = _Lacking("use cache(filename), or save and Dataset.load")
    sparse_batch = _Lacking("use ragged_batch, or batch elements that are SciPy sparse arrays")
