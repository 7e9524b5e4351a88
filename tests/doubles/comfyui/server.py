class PromptServer:
    """Keeps the latest text of each node."""

    def __init__(self):
        PromptServer.instance, self.texts = self, {}

    def send_progress_text(self, text, node_id):
        self.texts[node_id] = text
