// Package consoletest drives the web console in a browser, against running
// services. Its tests are here so that the main module needs no browser library.
package consoletest
