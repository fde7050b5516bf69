package main

import "github.com/pgmill/pgmill/admin"

// asideCmd serves all four ways in which a message is set aside.
type asideCmd struct {
	List    listCmd    `cmd:"" help:"List ${entries}, a line each."`
	Show    showCmd    `cmd:"" help:"Print ${entries} in full, with headers and payload."`
	Retry   retryCmd   `cmd:"" help:"Send ${entries} on their way again."`
	Discard discardCmd `cmd:"" help:"Delete ${entries} for good."`
}

// kind is the state that a command's first word confines it to, if it does.
type kind admin.State

func kindNamed(word string) kind { return kind(when(admin.State(word).SetAside(), word)) }

func (k kind) noun() string {
	if k == "" {
		return "message"
	}
	return admin.Noun(admin.State(k))
}
