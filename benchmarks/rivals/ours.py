"""mploader, with its defaults."""

from benchmarks.jobs.job import WORKERS
from benchmarks.jobs.tokens import BATCH, LANES, LENGTH, is_clean
from benchmarks.loaders.ours import without_early_start
from benchmarks.rivals import Stream
from mploader import Dataset, Loader


def build(files, tokenize, shuffled, workers=WORKERS):
    source = Dataset.from_jsonl(files)
    documents = (source.shuffle_blocks() if shuffled else source).filter(is_clean).map(tokenize)
    loader = Loader(documents.pack(LENGTH).batch(BATCH).lanes(LANES), workers, output="torch")
    return Stream(without_early_start(loader), loader.state_dict, loader.load_state_dict)
