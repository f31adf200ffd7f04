"""Label a table that is too large for one machine, with `map` in each of Dask's partitions.

    pip install 'dask[dataframe]'
    python examples/partitions.py prompts/reviews.csv labels

The workers here are processes. On a cluster, connect a `dask.distributed.Client` in place of that.
"""

import argparse

import dask
import dask.dataframe as dd

from triton_vllm_client import SyncClient

TEMPLATE = "Is this review positive or negative? Review: {review}"
LABELS = {"choice": ["positive", "negative"]}


def label(partition, url):
    # A connection cannot travel to a worker, so each partition makes its own.
    with SyncClient(url) as client:
        return client.map(
            partition, template=TEMPLATE, chat=True, structured_outputs=LABELS, progress=False
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reviews", help="CSV files with a `review` column, as a name or a pattern")
    parser.add_argument("folder", help="for the results, one Parquet file a partition")
    parser.add_argument("-u", "--url", default="localhost:8001")
    args = parser.parse_args()
    dask.config.set(scheduler="processes", num_workers=2)

    reviews = dd.read_csv(args.reviews).repartition(npartitions=2)
    # No rows need no server, and give the columns that Dask must know beforehand.
    columns = label(reviews.head(0), args.url)
    reviews.map_partitions(label, args.url, meta=columns).to_parquet(args.folder)


if __name__ == "__main__":
    main()
