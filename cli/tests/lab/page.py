"""Opens the pages of `compare` and `explain` in headless Chromium, and leaves screenshots in FOLDER.

Usage: page.py ALLOCHECK FOLDER
"""

import json
import lzma
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

JOB = Path(__file__).parents[3] / "examples/recordings/gpt2-oom.default.pickle.xz"
MARKUP = "</title></svg><img src=x.png><script>document.title='ran'</script>"
POLICIES = ["pytorch", "pytorch,expandable_segments:True", "bfc"]

allocheck, folder = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
folder.mkdir(parents=True, exist_ok=True)


def compare(trace, name):
    options = [word for policy in POLICIES for word in ("--policy", policy)]
    command = [allocheck, "compare", trace.name, "--limit", "5GiB", "--json", *options]
    output = subprocess.check_output([*command, "--html", folder / name], cwd=trace.parent)
    return json.loads(output)["rows"], (folder / name).as_uri()


def with_markup_in_its_frames():
    snapshot = pickle.loads(lzma.decompress(JOB.read_bytes()))
    for entry in snapshot["device_traces"][0]:
        entry["frames"] = [{"name": MARKUP, "filename": '"><b>.py', "line": 1}]
    path = folder / "<i>.pickle"
    path.write_bytes(pickle.dumps(snapshot))
    return path


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1200, "height": 800}, offline=True)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))

    rows, address = compare(JOB, "job.html")
    page.goto(address)
    peaks = page.locator(".figures td:nth-child(2)").all_inner_texts()
    assert peaks == [str(round(row["peak_reserved"] / 2**20)) for row in rows], peaks
    for series in ("requested", "allocated", "reserved"):
        boxes = [path.bounding_box() for path in page.locator(f".timeline .{series}").all()]
        assert len(boxes) == 3 and all(b["width"] > 200 and b["height"] > 50 for b in boxes)
    assert page.locator("details[open] .map .pinning").count() > 0
    assert ".py:" in page.locator("details[open] .pins").inner_text()
    page.screenshot(path=folder / "job.png", full_page=True)
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    _, marked = compare(with_markup_in_its_frames(), "markup.html")
    page.goto(marked)
    assert page.locator("script, img, b, h2 i").count() == 0
    assert page.title() == "allocheck compare" and page.inner_text("h2") == "<i>.pickle"
    assert MARKUP in page.locator("details[open] .pins").inner_text()

    explained = folder / "explain.html"
    command = [allocheck, "explain", folder / "<i>.pickle", "--limit", "5GiB", "--html", explained]
    subprocess.check_output(command)
    page.goto(explained.as_uri())
    assert page.locator("script, img").count() == 0 and page.title() == "allocheck explain"
    assert page.inner_text("h2") == "Cause: limit" and MARKUP in page.inner_text("ul")
    assert page.locator(".map .pinning").count() > 0 and page.locator(".timeline").count() > 1
    page.set_viewport_size({"width": 1200, "height": 800})
    page.screenshot(path=folder / "explain.png", full_page=True)
    assert requests == [address, marked, explained.as_uri()] and not errors, (requests, errors)
print("the pages hold")
