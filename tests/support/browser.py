"""Debian's Chromium, which can reach this machine alone."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import program

expect.set_options(timeout=60_000)


@contextmanager
def chromium(*, back_forward_cache=False):
    """Yield a browser. By default it has no back-forward cache, since Playwright loses track of a page from there."""
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program("chromium"),
            args=[only_loopback, "--disable-gpu"],
            ignore_default_args=["--disable-back-forward-cache"] if back_forward_cache else None,
        )


_CUT_OR_BROKEN = """() => {
  const found = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const node = texts.currentNode, range = new Range();
    if (node.parentElement.closest("pre, option, .pictures") || !node.parentElement.checkVisibility()) continue;
    for (const word of node.data.matchAll(/(?<=^|\\s)([<>+-]?[0-9][0-9.,]*(%| [kMG]B?)?|[A-Za-z]{2,12})(?=\\s|$)/g)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const lines = [...range.getClientRects()];
      const box = (node.parentElement.closest(".scroll") ?? document.body).getBoundingClientRect();
      const outside = lines.some((line) => line.left < box.left - 1 || line.right > box.right + 1);
      if (lines.length > 1 || outside) found.push(word[0]);
    }
  }
  return found.concat(document.documentElement.scrollWidth > innerWidth ? ["the page itself"] : []);
}"""


def unreadable(frame):
    """Return the numbers and the words that a line break or an edge of the window cuts."""
    return frame.evaluate(_CUT_OR_BROKEN)
