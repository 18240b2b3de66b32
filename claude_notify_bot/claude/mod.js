// Written by claude-notify's install command. It relays between Claude Code and the server, and decides nothing.
const BRIDGE = BRIDGE_COMMAND
const REPORT = REPORT_COMMAND
let turnId
let isListening = false
const contexts = new Map() // for each prompt of ours that has yet to enter
let reports = Promise.resolve()

// Claude may have deleted the folder that it works in, where no child can start.
const cwd = '/'

async function sendReport($, fields) {
  const mode = await $.state.get({ plugin: 'engine', key: 'mode' })
  const state = { session_id: await $.session.id(), cwd: await $.session.root(), permission_mode: mode.value }
  const { context, rateLimits, cost } = await $.session.usage()
  const usage = { context: { window: context?.window }, rateLimits, cost }
  const event = { hook_event_name: 'ModReport', ...state, usage, ...fields }
  await $.process.run(REPORT, { cwd, stdin: JSON.stringify(event) })
}

// In order, and never in Claude Code's way.
function report($, fields) {
  const now = { turn_id: turnId, ...fields }
  if (isListening) reports = reports.then(() => sendReport($, now)).catch(() => {})
}

async function submit($, order) {
  const prompt = { text: order.text, asUser: true, ...(order.steers ? { wait: false } : {}) }
  contexts.set(order.text, order.context)
  try {
    return { drop: (await $.prompt.submit(prompt)).drop }
  } finally {
    contexts.delete(order.text)
  }
}

async function carryOut($, order) {
  if (order.do === 'submit') return submit($, order)
  if (order.do === 'command') return $.command.run({ command: order.command, args: order.args })
  if (order.do === 'setModel') return $.config.set({ key: 'model', value: order.model })
  if (order.do === 'status') return $.ui.status(order.text || undefined)
  if (order.do === 'log') return $.ui.log(order.text)
  if (order.do === 'commands') return $.command.list()
  if (order.do === 'abort') return $.turn.abort({ turnId })
  if (order.do === 'stopTask') return $.tool.call({ tool: 'TaskStop', task_id: order.task })
}

async function obey($, order) {
  try {
    const hasMoved = order.session && order.session !== (await $.session.id())
    report($, { id: order.id, answer: hasMoved ? { has_moved: true } : { result: await carryOut($, order) } })
  } catch (error) {
    report($, { id: order.id, answer: { error: String(error) } })
  }
}

async function listen($) {
  const env = { CLAUDE_PROJECT_DIR: await $.session.root() }
  const input = JSON.stringify({ hook_event_name: 'ModBridge' })
  let unread = ''
  isListening = true
  for await (const { stream, text } of $.process.spawn({ argv: BRIDGE, cwd, env, input })) {
    if (stream !== 'stdout') continue
    const lines = (unread + text).split('\n')
    unread = lines.pop()
    for (const line of lines) void obey($, JSON.parse(line))
  }
  isListening = false
}

export function register(on) {
  on('session.start', async ($, e, next) => {
    const started = await next(e)
    if (e.isInteractive) listen($).catch(() => {})
    return started
  })
  // An event name that a client does not know fails the whole module, and 2.1.287 lacks `session.state`.
  on('session.*', { status: ['busy', 'idle', 'waiting'] }, ($, e, next) => {
    report($, { about: 'status', status: e.status })
    return next(e)
  })
  on('state.set', { plugin: 'engine', key: 'mode' }, ($, e, next) => {
    report($, { about: 'mode', permission_mode: e.value })
    return next(e)
  })
  on('classic.UserPromptSubmit', async ($, e, next) => {
    const context = contexts.get(e.prompt)
    const result = await next(e)
    return context ? { ...result, additionalContext: [...(result?.additionalContext ?? []), context] } : result
  })
  on('classic.*', { hook_event_name: 'Interrupt' }, ($, e, next) => {
    report($, { about: 'interrupt', reason: e.reason })
    return next(e)
  })
  on('turn.start', ($, e, next) => {
    if (e.agentId === undefined) {
      turnId = e.turnId
      report($, { about: 'turn.start' })
    }
    return next(e)
  })
  on('turn.complete', ($, e, next) => {
    if (e.agentId === undefined) {
      turnId = undefined
      report($, { about: 'turn.complete' })
    }
    return next(e)
  })
}
