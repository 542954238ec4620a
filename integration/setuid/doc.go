// Package setuid tests processes that change their credentials while they run.
package setuid
