"""Opens our pages and submits their forms, as a browser without scripts would."""

import urllib.request
from html.parser import HTMLParser
from urllib.parse import urlencode, urljoin


class KeepErrors(urllib.request.HTTPErrorProcessor):
    def http_response(self, request, response):
        return super().http_response(request, response) if response.status == 303 else response


class Page(HTMLParser):
    def __init__(self, browser, response):
        super().__init__()
        self.browser, self.url, self.status, self.headers = browser, response.url, response.status, response.headers
        self.source = response.read().decode()
        self.tags, self.text = [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    def submit(self, **fields):
        (form,) = self.find("form")
        assert form["method"] == "post"
        hidden = {field["name"]: field["value"] for field in self.find("input") if field["type"] == "hidden"}
        ticked = {field["name"]: field["value"] for field in self.find("input") if "checked" in field}
        return self.browser.open(urljoin(self.url, form.get("action", "")), {**hidden, **ticked, **fields})


class Browser:
    def __init__(self, **headers):
        self._headers = headers
        handlers = [urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor(), KeepErrors()]
        self._opener = urllib.request.build_opener(*handlers)

    def open(self, url, form=None):
        data = None if form is None else urlencode(form, doseq=True).encode()
        with self._opener.open(urllib.request.Request(url, data, self._headers), timeout=30) as response:
            return Page(self, response)


def press(card, action, **fields):
    """Tap a card's button and confirm on the page."""
    return Browser().open(card.link(action)).submit(**fields)
