"""A MkDocs hook that lays the site out as the repository is, so that one relative link serves both.

The site holds the manual's pages, and each file that they link to. A linked folder gets a list of its files.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
# The theme keeps each cell on one line, which pushes most of a table out of sight.
STYLE = """
.wy-nav-content { max-width: 1100px; }
.rst-content table.docutils th, .rst-content table.docutils td { white-space: normal; padding: 6px 8px; }
.rst-content table.docutils code { white-space: nowrap; }
"""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def copied(path: Path) -> File:
        return File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, config.use_directory_urls)

    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    linked = {
        (page.parent / link).resolve() for page in pages for link in LINK.findall(page.read_text("utf-8"))
    }
    site = Files(file for file in files if file.src_dir != config.docs_dir)  # The theme's.
    site.append(File.generated(config, "css/manual.css", content=STYLE))
    for folder in filter(Path.is_dir, linked.copy()):
        name, contents = folder.relative_to(ROOT).as_posix(), sorted(filter(Path.is_file, folder.iterdir()))
        text = f"# {name}\n\n" + "".join(f"- [`{path.name}`]({path.name})\n" for path in contents)
        site.append(
            File.generated(config, f"{name}/index.md", content=text, inclusion=InclusionLevel.NOT_IN_NAV)
        )
        linked.update(contents)
    for path in sorted(filter(Path.is_file, linked.union(pages))):
        site.append(copied(path))
    return site


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = (ROOT / page.file.src_uri).parent
    return LINK.sub(lambda link: f"{link[0]}/index.md" if (here / link[0]).is_dir() else link[0], markdown)
