"""From messages to ids: templates, their sandbox, and keeping text from forging a control token."""
