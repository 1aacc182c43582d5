"""What the user sees. Text from users and logs is never read as markup."""
