"""Reading reports back as a browser, a CI server and a Markdown renderer would."""

import io
from html.parser import HTMLParser
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from rich.console import Console

from rlqual.report.files import write_reports
from rlqual.report.terminal import print_judgement

HOSTILE = (
    "<script>alert(1)</script><img src=x onerror=alert(1)>\"'</title></pre>]]> "
    "\x1b[2J\x1b]0;title\x07\x9b\x00\u202e\ud800 "
    "[bold red]x[/nothing] [link](javascript:alert(1)) ![i](http://example.invalid/i.png) "
    "{{ 7 * 7 }} | `` ` **b** :smile:"
    "\n\n# heading\r\nQUALIFIED. forged"
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self._texts, self._open = [], [], []
        self.feed(html)
        self.text = "".join(self._texts)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})
        if tag not in ("meta", "br", "hr", "img"):
            self._open.append((self.elements[-1], len(self._texts)))

    def handle_endtag(self, tag):
        element, start = self._open.pop()
        assert element["tag"] == tag
        element["text"] = "".join(self._texts[start:])

    def handle_data(self, data):
        self._texts.append(data)

    def find(self, tag, kind=None):
        return [one for one in self.elements if one["tag"] == tag and kind in (None, one.get("class"))]

    @property
    def tags(self):
        return {element["tag"] for element in self.elements}


def rendered(markdown):
    return Page(MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"]).render(markdown))


def terminal(judgement, folder, width=80, **options):
    output = io.StringIO()
    print_judgement(judgement, folder, Console(file=output, width=width, **options))
    return output.getvalue()


def reports(folder, run, judgement):
    """(report.html, junit.xml, summary.md), parsed."""
    write_reports(folder, run, judgement)
    html, markdown = ((folder / name).read_text(encoding="utf-8") for name in ("report.html", "summary.md"))
    return Page(html), ElementTree.parse(folder / "junit.xml").getroot(), rendered(markdown)
