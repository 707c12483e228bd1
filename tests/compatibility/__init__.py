"""What users have stored or written against a release, which every later release must honour."""
