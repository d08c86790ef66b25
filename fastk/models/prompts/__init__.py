"""Prompt generators: they produce the text encoder's input."""

from fastk.models.prompts.caption import CaptionPrompt
from fastk.models.prompts.cfpl import ContentPrompt, StylePrompt
from fastk.models.prompts.coop import CoCoOpPrompt, CoOpPrompt
from fastk.models.prompts.paraphrases import ParaphrasePrompt
from fastk.models.prompts.predicted import PredictedCaption
from fastk.models.prompts.qformer import QFormerPrompt
from fastk.models.prompts.template import TemplatePrompt
