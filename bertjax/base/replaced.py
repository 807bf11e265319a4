"""Which of a folder's files a new model takes the place of."""

from bertjax.base.folders import files_matching as files_matching
