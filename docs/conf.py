"""How Sphinx builds the site, for `make docs`."""

import sys
from pathlib import Path

from corral.version import VERSION

sys.path.insert(0, str(Path(__file__).parent))

project = "Corral"
release = VERSION
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generated"]

myst_heading_anchors = 3
highlight_language = "text"
smartquotes = False  # They would turn a flag's two hyphens into a dash.

default_role = "code"  # Docstrings put names between single backticks.
autodoc_default_options = {"undoc-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_mock_imports = ["stable_baselines3"]
python_maximum_signature_line_length = 80
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Corral {VERSION}"
html_copy_source = False
html_show_copyright = False
html_static_path = ["style"]
html_css_files = ["manual.css"]
