// Package schedule breaks simulated links at every stage of a connection's life,
// on seeded schedules.
package schedule
