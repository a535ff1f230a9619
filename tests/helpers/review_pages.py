"""Read the data of a review page without a browser."""

import base64
import io
import json
import re

import numpy as np
from PIL import Image


def read_page_data(html_path):
    """Return the object that page_data.js describes."""
    return json.loads(re.search(r'id="page-data"[^>]*>(.*?)</script>', html_path.read_text("utf-8"))[1])


def list_image_names(page_data, section_index):
    """List the name of each image of a section, in page order."""
    return [page_data["images"][str(item["row"])]["name"] for item in page_data["sections"][section_index]["items"]]


def decode_data_url(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))).astype(int)
