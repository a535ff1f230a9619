"""Render a Jinja template to one self-contained HTML file."""

import jinja2

from twinview.utils.output_file import OutputFile


def write_html(template_name: str, output: OutputFile, **context: object) -> None:
    """Render a template with autoescaping, so that file and class names cannot inject markup.

    Args:
        template_name: A file name in the `templates` directory.
        output: The file to write.
        **context: The template's variables. Every page needs `title`.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("twinview.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    html = environment.get_template(template_name).render(context)
    output.write_bytes(html.encode(errors="backslashreplace"))  # A file name may not be valid UTF-8.
