"""MkDocs hooks. The site has the repository's layout, so that one relative link serves both."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
SOURCES = ("README.md", "CHANGELOG.md", "docs/*.md", "docs/*.svg", "examples/*.py")


def on_config(config):
    """The README's table of pages is the navigation, so a page that it leaves out fails the build."""
    rows = re.findall(
        r"^\| \[(.+?)\]\((docs/.+?\.md)\)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE
    )
    config.nav = [{"Home": "README.md"}, *({title: page} for title, page in rows), "CHANGELOG.md"]


def on_page_markdown(markdown, **_):
    """A site cannot list a folder, so a link to the examples becomes one to each."""
    links = ", ".join(f"[{path.name}](examples/{path.name})" for path in sorted(ROOT.glob("examples/*.py")))
    return markdown.replace("[examples/](examples)", links)


def on_files(files, config):
    paths = [path.relative_to(ROOT).as_posix() for pattern in SOURCES for path in sorted(ROOT.glob(pattern))]
    own = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*own, *(file for file in files if file.src_dir != config.docs_dir)])


class FencedDoctests(griffe.Extension):
    """Markdown would read a docstring's `>>>` as a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*?(?=\n\n|\Z)", "```pycon\n\\g<0>\n```", obj.docstring.value
            )
