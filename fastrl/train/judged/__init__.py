"""Training that asks a judge as it goes. docs/online-preferences.md is the manual."""
