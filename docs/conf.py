"""How ``make docs`` builds the site from the Markdown in this folder."""

import picklesubmit

project, release = "picklesubmit", picklesubmit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
# Links to headings then have the same anchors as in a repository's web view.
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "member-order": "bysource"}
napoleon_use_ivar = True
autodoc_typehints = "none"
# torch is too large to install only for one docstring.
autodoc_mock_imports = ["lightning", "pytorch_lightning", "torch", "joblib"]
