"""`ShellAgent`: a model behind an OpenAI-compatible server, at an episode's shell."""
