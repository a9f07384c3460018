"""From messages to ids: templates, their sandbox, and keeping content from turning into a control token."""
