"""How a prompt is put to the model."""

from fastrl.config.base import Options, Settings, setting


class PromptSettings(Settings):
    topic = "chat template"

    chat_template: bool = True
    """Send string prompts as a user message, if the model has a chat template."""
    chat_template_file: str | None = setting(None, path=True, whole_run=True)
    """Use this Jinja file as the chat template, in place of the model's own."""
    chat_template_kwargs: Options = setting(default_factory=dict, whole_run=True)
    """The chat template gets these variables, such as enable_thinking=false."""
