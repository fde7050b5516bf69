// Package upgradetest shows that whatever the last release stored is still
// delivered or listed after Migrate, and that nothing is applied twice. It has
// only tests. testdata/README.md says what is stored.
package upgradetest
