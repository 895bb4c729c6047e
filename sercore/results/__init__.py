"""The writer and reader of results, result formatting and the HTML report."""
