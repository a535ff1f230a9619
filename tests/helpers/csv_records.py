"""Read the CSV files that commands write, without twinview's own reader."""

import csv


def read_csv_records(path):
    """Return one dict for each row, with the keys in the header's order."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
