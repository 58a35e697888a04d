"""The document service's part, for tests that speak to an engine themselves."""

import itertools
import json
import secrets

from tiffin._errands import REPORTS_NAMESPACE


def errand(preamble, documents, question=(), **wishes):
    """A prompt, and its `kv_transfer_params`."""
    bounds = itertools.accumulate(map(len, documents), initial=len(preamble))
    spans = [list(span) for span in itertools.pairwise(bounds)]
    wishes = {"documents": spans, "report": secrets.token_hex(16), **wishes}
    return [*preamble, *itertools.chain(*documents), *question], {"tiffin": wishes}


def has_report(store, params):
    return store.namespace(REPORTS_NAMESPACE).exists_many([params["tiffin"]["report"]]) == [True]


def report_of(store, params):
    reports, key = store.namespace(REPORTS_NAMESPACE), params["tiffin"]["report"]
    reports.wait([key], 60)
    return json.loads(reports.get(key))
